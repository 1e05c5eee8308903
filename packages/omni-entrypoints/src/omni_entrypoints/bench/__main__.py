from omni_entrypoints.bench.cli import app

if __name__ == "__main__":
    app()
