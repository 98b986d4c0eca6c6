import gc


def main() -> None:
    gc.disable()  # looking for garbage among the modules would take a third of the start-up
    from engine.server import process

    gc.freeze()
    gc.enable()
    process.main()


if __name__ == "__main__":
    main()
