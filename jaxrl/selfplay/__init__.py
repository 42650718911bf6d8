"""Self-play: frozen opponents, the results of matches, and the league."""
