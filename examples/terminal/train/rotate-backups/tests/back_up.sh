# Both steps' tests use this. It succeeds if a backup of that name is made, and holds what it should.
back_up() {
  local folder
  folder=$(mktemp -d)/"some files"
  mkdir "$folder" && echo "$1" > "$folder/name"
  /app/backup.sh "$folder" "$1" && [ "$(tar -xzOf "/backups/$1.tar.gz" --wildcards '*name')" = "$1" ]
}
