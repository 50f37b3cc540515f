"""Samples of one image or several, as the rows or columns of a matrix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from distlbp.arrays import Array

PATH_JOINER = " + "


@dataclass(frozen=True)
class Templates:
    """Sample `i` is made of the images ``members[starts[i]:starts[i + 1]]``."""

    members: Array
    starts: Array

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Templates":
        """Images with one split, subject and template are one sample; a blank is one image.

        Samples are in the order of their first images.
        """
        positions = np.arange(len(table))
        if "template" not in table:
            return cls(positions, np.arange(len(table) + 1))
        keys = table[[name for name in ("split", "subject", "template") if name in table]]
        keys = keys.assign(alone=np.where(table["template"] == "", positions, -1))
        samples = keys.groupby(list(keys.columns), sort=False, dropna=False).ngroup().to_numpy()
        return cls(np.argsort(samples, kind="stable"), np.r_[0, np.bincount(samples).cumsum()])

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def are_single_images(self) -> bool:
        return len(self) == len(self.members)

    def sample_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """One row for each sample. Metadata on which its images disagree is left blank."""
        if self.are_single_images:
            return table
        samples = np.repeat(np.arange(len(self)), np.diff(self.starts))
        groups = table.iloc[self.members].groupby(samples)
        merged = groups.first()
        mixed = groups.nunique(dropna=False) > 1
        for name in table.columns:
            if name in ("path", "digest", "original"):
                merged[name] = groups[name].agg((PATH_JOINER if name == "path" else " ").join)
            elif merged[name].dtype.kind == "b":
                merged[name] = groups[name].any()
            elif merged[name].dtype.kind in "iufM":
                merged[name] = merged[name].mask(mixed[name])
            else:
                merged[name] = merged[name].mask(mixed[name], "")
        return merged.reset_index(drop=True)
