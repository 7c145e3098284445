# Without this file in its HOME, a Ray head asks three clouds' metadata addresses where it runs.
{}
