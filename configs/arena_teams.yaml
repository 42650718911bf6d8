# Two squads in arena, one policy for both, trained by self-play.
total_steps: 1.5M
env:
  id: arena
  kwargs: {teams: 2}
self_play: true
