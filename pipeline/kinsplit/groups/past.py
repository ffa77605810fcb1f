"""What earlier runs did with a row, and what that leaves open for its group."""

from enum import IntEnum

import numpy as np

from kinsplit.arrays import Array, Mask, Records


class Place(IntEnum):
    """Where a row belongs since the held-out sets were drawn. Outputs store these numbers."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    #: It was held out until a bridge tied it to an earlier split.
    RETIRED = 3
    #: It was there at the draw, and has been in no split since.
    UNUSED = 4
    #: It came after the draw, and has been in no split.
    ADDED = 5
    NEW = 6


class Mark(IntEnum):
    """What a row asks of its group. The least of its rows' marks holds."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    #: It is not new, so the group tops up no set.
    OLD = 3
    #: New sets are drawn, and it was once in validation.
    NOT_TEST = 4
    NEW = 5


class Memory(IntEnum):
    """Whether the history can see copies of an id's vector. Outputs store these numbers."""

    NO_CODE = 0
    CODED = 1
    #: `--forget` has named it, so it never has a code again.
    FORGOTTEN = 2


#: The `was` of a row that the previous run did not have.
ABSENT = -1
NEVER_USED, NO_FOLD = 3, 127
PAST = np.dtype(
    [
        ("place", np.int8),
        #: The latest split that the row may ever be in.
        ("limit", np.int8),
        ("mark", np.int8),
        #: Its split in the previous run.
        ("was", np.int8),
        #: The earliest split that it has itself been in, or `NEVER_USED`.
        ("used", np.int8),
        ("fold", np.int8),
        #: Whether it must be searched, since no earlier work holds for it.
        ("fresh", bool),
        #: Whether it is sealed already against all rows that are not fresh.
        ("proved", bool),
        #: Whether it is known to pair with no deleted training row.
        ("clear", bool),
        ("memory", np.int8),
    ]
)


def unknown(rows: int) -> Records:
    """The past of rows that have none."""
    fields = (Place.NEW, Place.TEST, Mark.NEW, ABSENT, NEVER_USED, NO_FOLD, True, False, True)
    one = np.array([(*fields, Memory.NO_CODE)], PAST)
    return np.tile(one.view(np.int8), rows).view(PAST)


def is_held_out(places: Array) -> Mask:
    """For places, marks or splits."""
    result: Mask = (places == Place.VALIDATION.value) | (places == Place.TEST.value)
    return result


def marks(place: Array, limit: Array) -> Array:
    result = np.where(limit == Place.VALIDATION.value, Mark.NOT_TEST, Mark.NEW)
    result[place != Place.NEW.value] = Mark.OLD
    np.copyto(result, np.minimum(place, limit), where=is_held_out(place))
    result[limit == Place.TRAIN.value] = Mark.TRAIN
    return result
