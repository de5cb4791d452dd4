"""Who the samples are, and what becomes of each when a folder changes. Nothing here does I/O.

reconcile    pairs the stored samples with the found ones, and gives each an action
cohort       turns those actions into the next table, and says what has changed
dealing      gives each sample its split and fold, by the rules in splits and subjects
leaks        notices subjects that nothing states, for a warning
withdrawals  remembers who was removed
cells        the table's rows while they are being made
"""
