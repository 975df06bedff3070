"""The network, its trainers and the hybrid models built from them."""
