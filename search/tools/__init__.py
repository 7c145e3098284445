"""Commands that train without running a study: doctor, dry run, rerun and reproduce."""
