"""Where studies are kept: Optuna's storage, the files that nodes share, and the stored forms of trials and status."""
