# Bash reads this through BASH_ENV. Scripts often overwrite PYTHONPATH, which would drop the hook, so a
# trap puts it back before each command. The trap keeps $? and $_, and stays out of `set -x` output.
{
    __dsdebug_keep_hook() {
        case ":${PYTHONPATH-}:" in
            *":${PYTHON_DSDEBUG_HOOK-}:"*) ;;
            *) [ -z "${PYTHON_DSDEBUG_HOOK-}" ] ||
                export PYTHONPATH="$PYTHON_DSDEBUG_HOOK${PYTHONPATH:+:$PYTHONPATH}" || : ;;
        esac
    }
    trap '{ __dsdebug_keep_hook "$_"; } 2>/dev/null' DEBUG
    if [ -f "${PYTHON_DSDEBUG_BASH_ENV-}" ]; then __dsdebug_chain=1; else __dsdebug_chain=; fi
} 2>/dev/null
${__dsdebug_chain:+. "$PYTHON_DSDEBUG_BASH_ENV"}
