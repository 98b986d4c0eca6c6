import gc


def main() -> None:
    gc.disable()  # looking for garbage among the modules would take a third of the start-up
    from gateway import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
