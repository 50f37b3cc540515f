import numpy as np
import pytest
from scipy.sparse import csr_array

from distlbp.kernels.reductions import weighted_sums


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_sums_equal_a_sparse_product(dtype):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(0, 99, (50, 37)).astype(dtype), rng.random(50)
    owners = rng.permutation(50) % 7
    expected = csr_array((weights, (owners, np.arange(50)))) @ rows
    np.testing.assert_allclose(weighted_sums(rows, weights, owners), expected, 1e-12)
