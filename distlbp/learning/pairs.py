from distlbp.learning.training_pairs import genuine_pairs as genuine_pairs  # SHIM
from distlbp.learning.training_pairs import impostor_pairs as impostor_pairs  # SHIM
