"""What is learnt from training faces: boosting, subspaces and metrics.

Arrays go in and arrays come out. Nothing here knows of Dask or of storage: a caller that wants
work spread out passes a `row_blocks.TaskRunner` or a `boosting.CandidateSearch`.
"""
