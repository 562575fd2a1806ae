def doctor() -> None:
    """Show the devices and toolchains here, what each family can do, and how to get what is missing."""
    from workbench.workflows.diagnosis import diagnose

    for heading, entries in diagnose().items():
        print(heading)
        width = max(map(len, entries))
        for name, text in entries.items():
            print(f"  {name:<{width}}  {text}")
