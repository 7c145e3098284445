"""The Ray head and the MLflow UI that `paceline serve` runs when no others are configured."""
