from servers import s3, slurm

__all__ = ["s3", "slurm"]
