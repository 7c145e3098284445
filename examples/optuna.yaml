train: optuna_script.py:objective
objective: accuracy
maximize: [accuracy]
budget: {trials: 40}
