# Bash reads this through BASH_ENV. Scripts often overwrite PYTHONPATH, which would drop the hook, so a
# trap puts it back before each command. A command that asks whether the variable is set gets the
# answer that it would get without us. The trap keeps $? and $_, and stays out of `set -x` output.
{
    __dsdebug_first=$_
    __dsdebug_keep_hook() {
        local hook=${PYTHON_DSDEBUG_HOOK-}
        [[ $hook ]] || return 0
        case $BASH_COMMAND in
            export\ *\$\{PYTHONPATH:[-+]* | \[*PYTHONPATH* | test\ *PYTHONPATH*)
                [[ ${PYTHONPATH-} != "$hook/" ]] || unset PYTHONPATH || :
                return 0
                ;;
        esac
        # It must come first, or another sitecustomize would run in its place.
        case ${PYTHONPATH-}: in
            "$hook:"* | "$hook/:"*) return 0 ;;
            :) hook=$hook/ ;;
            *) hook=$hook:$PYTHONPATH ;;
        esac
        # Setting a read-only variable would end the script.
        if (unset PYTHONPATH); then export PYTHONPATH="$hook"; fi
    }
    trap '{ __dsdebug_keep_hook "$_"; } 2>/dev/null' DEBUG
    if [ -f "${PYTHON_DSDEBUG_BASH_ENV-}" ]; then __dsdebug_chain=1; else __dsdebug_chain=; fi
} 2>/dev/null
${__dsdebug_chain:+. "$PYTHON_DSDEBUG_BASH_ENV"}
{ : "$__dsdebug_first"; } 2>/dev/null
