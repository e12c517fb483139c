def case_png(suite, case, evidence):
    return b""


def change_png(suite, change):
    return b""
