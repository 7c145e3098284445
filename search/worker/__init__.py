"""What runs on a worker, the messages that it exchanges with the driver, and the Trainables for users' own Tuners."""
