"""Ray: connecting to it, placing workers on its nodes, and replacing those that die or freeze."""
