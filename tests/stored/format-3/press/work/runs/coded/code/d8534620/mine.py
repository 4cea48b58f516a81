import polars as pl

from vent import api

# task.toml does not name the column `load`.
load_features = [(api.lag(pl.col("drive"), 1) * pl.col("load")).alias("lagged_drive_by_load")]
