"""How each engine's command line is recognised, and the fields that its flags become."""
