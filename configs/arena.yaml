env: arena  # The default run: a squad that has to remember which weapon works.
