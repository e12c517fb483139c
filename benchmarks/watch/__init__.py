"""Does `convcheck watch` name a drift before the loss shows it, and stay silent through long healthy runs?"""
