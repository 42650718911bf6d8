# One policy for both sides, by self-play. Needs: pip install 'pettingzoo[classic]'
total_steps: 500k
env:
  id: pettingzoo:connect_four_v3
  teams: {red: player_0, black: player_1}
self_play: true
