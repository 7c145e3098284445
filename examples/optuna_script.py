"""An ordinary Optuna script. `python optuna_script.py` runs it under Optuna, and optuna.yaml under paceline."""

import optuna
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

x, y = load_digits(return_X_y=True)
x_train, x_valid, y_train, y_valid = train_test_split(x / 16, y, random_state=0)


def objective(trial):
    penalty = trial.suggest_categorical("penalty", ["l2", "elasticnet"])
    l1_ratio = trial.suggest_float("l1_ratio", 0, 1) if penalty == "elasticnet" else 0
    alpha = trial.suggest_float("alpha", 1e-6, 1e-1, log=True)
    classifier = SGDClassifier(penalty=penalty, l1_ratio=l1_ratio, alpha=alpha)
    for step in range(16):
        classifier.partial_fit(x_train, y_train, classes=range(10))
        accuracy = classifier.score(x_valid, y_valid)
        trial.report(accuracy, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    trial.set_user_attr("zero_weights", (classifier.coef_ == 0).mean())
    return accuracy


study = optuna.create_study(direction="maximize")
study.optimize(objective, n_trials=40)
print(study.best_params)
