"""The stages of the pipeline, as Dask graphs between stores."""
