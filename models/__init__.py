"""What is trained: data, networks, cohorts, kernels and heads."""
