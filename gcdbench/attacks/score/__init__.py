"""Score-based attacks, which maximize a loss of the served scores."""
