from audiolm_jax.cli.main import main

main()
