-- MLflow gets a database of its own, because it and Optuna both keep their version in a table named alembic_version.
\getenv password MLFLOW_DB_PASSWORD
CREATE ROLE mlflow LOGIN PASSWORD :'password';
CREATE DATABASE mlflow OWNER mlflow;
REVOKE CONNECT ON DATABASE paceline FROM PUBLIC;
