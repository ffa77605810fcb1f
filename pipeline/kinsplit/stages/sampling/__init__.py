"""Choosing the held-out groups and the folds, and placing each row.

Start with `assign`, which draws an `Assignment`, and `placement`, which applies it to rows.

A *set* is validation or test. A row *counts* towards a set's size if it is labelled, is not
excluded beforehand and, with `--time`, is dated. A set's *need* is its `SizeTarget`. The driver
draws a set from a *pool*, a bounded random sample of the candidate groups. A set too large for that
takes most of its groups by their random keys alone, as its *bulk*. An *anchor* is a group that must
stay in train. *Standing* rows are those that a set has from an earlier split.

Times are microseconds since 1970. A group is named by the minimum of its rows' hashes.
"""
