"""Whether healthy mixed-precision runs of library models pass. They are held out: tune nothing on them."""
