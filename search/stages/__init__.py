"""A study's stages (search, confirmation, refit, test) and the coordinator that hands out their work. No Ray."""
