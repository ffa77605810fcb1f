"""Storage, the exchange of records between tasks, and Dask."""
