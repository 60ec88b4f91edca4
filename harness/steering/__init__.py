"""Forks of stored traces. `replay` plans the arms, `fork_point` computes them, `causal` judges them."""
