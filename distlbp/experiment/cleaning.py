from distlbp.experiment.folder import clean as clean  # SHIM
