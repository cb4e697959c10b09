# yaml-language-server: $$schema=$schema
# This is the only file that you need to edit. Paths lie under data/, and `edgekiln add` adds another model.
# Check each line marked GUESS: the wrong preprocessing gives no error, only a worse model.
#
# Each kind of target has a section of its own, with a name for each artifact. For example:
$examples

models: {}
