"""What is learnt from training faces: boosting, subspaces and metrics."""
