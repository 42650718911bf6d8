# One policy for both sides, by self-play. Needs: pip install 'pettingzoo[classic]'
total_steps: 400k
env:
  id: pettingzoo:tictactoe_v3
  teams: {x: player_1, o: player_2}
self_play: true
