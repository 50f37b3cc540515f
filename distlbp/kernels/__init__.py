"""The numerical core: NumPy and numba on plain arrays. Nothing here knows of Dask or storage.

- Infrastructure: `jit`, `simd`, `intrinsics` and `buffers`.
- Images to features: `warp`, `filters`, `patterns` and `histograms`.
- Features to scores: `comparator`, `panels`, `chi_square`, `stump_sum`, `window_stumps`,
  `inner_product` and `real_rows`.
- Scores to results: `counting` and `reductions`.
- Training: `stump_search`. Parsing: `pair_lines`.

Words that these modules share:

- A *row* is the feature vector of one face.
- A *tile* is a block of scores, with a row for each query and a column for each target.
- A *lane* is one element of a SIMD vector.
- A *panel* is a group of target rows, transposed so that each target has a lane to itself.
- A *pitch* is the number of elements from one row of an array to the next.
"""
