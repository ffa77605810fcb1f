"""The method's internal sizes. Users never set them; tests shrink them to reach the large paths."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    #: Rows in a partition. None derives it from the corpus's row count.
    partition_rows: int | None = None
    #: Bytes of records that one task loads at once. None derives it from the workers' memory.
    task_bytes: int | None = None
    #: The driver reads the headers of up to this many shards by itself.
    driver_headers: int = 2_000
    #: The maximum byte ranges in one map output of a shuffle. The search takes 4 times that.
    fan_out: int = 128
    #: A corpus up to this size is one cell, and so is searched exactly.
    exact_rows: int = 50_000
    #: Rows nearest to each cell, on average. The cells of a large corpus are larger.
    cell_rows: int = 1_000
    #: No row is searched in more cells than this.
    max_cells_per_row: int = 8
    #: About this many of a hub's followers are searched. A cluster of twice that gets a hub.
    searched_followers: int = 1_000
    #: Above this many cells they are fitted in two levels.
    flat_cells: int = 1_024
    #: Coordinates in a sketch, a multiple of 4. None measures the cheapest on the sample.
    sketch_length: int | None = None
    #: Rows of candidate groups that may meet in one task.
    pool_rows: int = 1_000_000
    #: The pool is large enough for this many of the largest eligible groups, if small ones allow.
    pool_groups: int = 2_000
    #: Held-out rows that `--seal sample` compares with the corpus.
    seal_sample_rows: int = 20_000
    #: Rows of a partition whose codes the history keeps in one file.
    code_file_rows: int = 2**16
    #: Comparisons with deleted rows' codes that are made ahead, once a drawn row is a suspect.
    screen_comparisons: int = 10**10
    #: `calibrate` compares all rows of a corpus up to this size, and else a sample of this size.
    calibration_exact_rows: int = 200_000
    calibration_sample_rows: int = 10_000
    #: The pairs that it counts in any case. Thresholds with far more are left to a small sample.
    calibration_pairs: int = 30_000_000
