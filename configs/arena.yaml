# The default run: a squad that has to remember which weapon works. Every other key is at its default.
env:
  id: arena
