def render(results, stored):
    return "<!doctype html>"
