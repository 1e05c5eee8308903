class Lifecycle:
    pass


class BlockingLifecycle:
    pass
