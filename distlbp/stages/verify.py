from distlbp.stages.encode import verify as verify
