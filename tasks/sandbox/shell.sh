# Runs one command after another for shell.py. $1 is a folder for its files, $2 the first working directory.
#
# A request is "MARKER LENGTH\n" and LENGTH bytes of command. The answer is MARKER, the output, then MARKER and a
# three-digit exit code. The client may send "kill\n" meanwhile, and sends "done\n" once it has the code.
#
# Each command gets a new bash, which inherits variables, functions and the directory from a file. So no command can
# leave the shell exited, redirected or waiting for a quote, and one that is killed loses nothing from earlier ones.

# The file is replaced whole, since a command can be killed at any moment.
__save() {
    local __status=$? __name IFS=$' \t\n'
    set +euvx +o noclobber
    {
        shopt -p
        umask -p
        for __name in $(compgen -v); do
            case $__name in
                BASH_ENV) ;;
                __status | __name | __folder | __command | _ | BASH* | COMP_WORDBREAKS | DIRSTACK | EPOCH* | EUID | \
                    FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | OPTIND | PIPESTATUS | PPID | PWD | RANDOM | \
                    SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) continue ;;
            esac
            declare -p "$__name"
        done
        declare -f
        declare -Fx
        printf 'builtin cd -- %q; OLDPWD=%q\n' "$PWD" "$OLDPWD"
    } >"$__folder/next" && command -p mv -f "$__folder/next" "$__folder/state"
    return "$__status"
}

__folder=$1
cd "$2"
exec 2>/dev/null
mkdir -p "$__folder"
[[ -s $__folder/state ]] || __save

# On one line, so that bash's messages count the lines of the command. The second __save is for commands that set an
# EXIT trap of their own.
runner='__folder=$1; shift; . "$__folder/state" 2>/dev/null; IFS= read -rd "" __command <"$__folder/command"; '
runner+='trap "{ __save; } 2>/dev/null" EXIT; eval "$__command"; { __save; } 2>/dev/null'

# Kills the descendants of $1 and the process groups they lead. Builtins only: there may be no process to spare.
kill_below() {
    local -A children=()
    local file stat pid
    for file in /proc/[0-9]*/stat; do
        read -r stat <"$file" || continue
        set -- "$1" ${stat##*) }
        children[$3]+=" ${stat%% *}"
    done
    set -- ${children[$1]}
    while (($#)); do
        pid=$1
        shift
        kill -KILL -- "-$pid" "$pid"
        set -- "$@" ${children[$pid]}
    done
}

while read -r marker length; do
    LC_ALL=C IFS= read -rN "$length" command
    # A command may have deleted the state; the next shell starts afresh.
    [[ -s $__folder/state ]] || exit
    printf %s "$command" >"$__folder/command" || exit
    printf %s "$marker"
    exec 4< <(
        set -m
        (exec -c -a bash "$BASH" --norc -c "$runner" bash "$__folder") </dev/null 2>&1 &
        wait $!
        printf '%s%03d' "$marker" $?
    )
    job=$!
    cat <&4 &
    relay=$!
    while read -r order && [[ $order == kill ]]; do
        kill_below "$job"
    done
    kill -KILL "$relay"
    wait "$relay"
    # Background jobs still hold the pipe. They must neither block nor die on it, nor reach a later result.
    cat <&4 >/dev/null &
    exec 4<&-
done
