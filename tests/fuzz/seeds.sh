#!/bin/bash
# Writes a few small files of each format into that format's folder, under the current one.
set -eu

seed() {
  mkdir -p "$1"
  printf '%b' "${@:3}" >"$1/$2"
}
# A byte with the length of $1.
length() { printf '\\x%02x' "${#1}"; }
repeated() { for _ in $(seq "$2"); do printf '%s' "$1"; done; }

safetensors() { seed safetensors "$1" "$(length "$2")" '\0\0\0\0\0\0\0' "$2" "$3"; }
safetensors two '{"a":{"dtype":"I16","shape":[1,2],"data_offsets":[0,4]},"b":{"dtype":"BOOL","shape":[],"data_offsets":[4,5],"more":[{"x":[1.5]}]}}' 'abcd\01'
safetensors own '{"__metadata__":{"freshet.format":"1","freshet.seed":"7","freshet.random_steps":"0"},"a":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}' ''
cp "$(dirname "$0")/../runtime/fixtures/version1.safetensors" safetensors

npy() { seed npy "$1" '\x93NUMPY' "$2" "$(length "$4")" "$3" "$4" "$5"; }
npy rows '\x01\x00' '\0' "{'descr': '<f2', 'fortran_order': False, 'shape': (2,), }" abcd
npy columns '\x02\x00' '\0\0\0' "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 1, 2)}" abcdefgh

seed idx bytes '\0\0\x08\x02' '\0\0\0\x02\0\0\0\x03' abcdef
seed idx shorts '\0\0\x0b\x01' '\0\0\0\x02' 'ab\xff\xfe'
gzip --keep --force --no-name npy/rows idx/bytes

seed csv commas '\0size,cost,kind\n1.5,"1,200","a ""b"""\n-2,3e2,c\n'
seed csv semicolons '\x01Sales;;\r\n\r\nsize;cost;kind;\r\n1,5;1 200;a;\r\nNA;3,25;c;\r\n'
seed csv wide '\0\xff\xfe1\0\t\0\x3c\xd8\x0a\xdf\n\0'

seed device gpu gpu:12
seed device cpu cpu

# One grey block, with EXIF data that turns it. Each Huffman table has a single code.
jpeg() {
  seed image "$1" '\xff\xd8\xff\xe1\0\x1eExif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0' \
    '\xff\xdb\0\x43\0' "$(repeated '\x01' 64)" "$2" '\0\x0b\x08\0\x08\0\x05\x01\x01\x11\0' \
    '\xff\xc4\0\x26\0\x01' "$(repeated '\0' 16)" '\x10\x01' "$(repeated '\0' 16)" \
    '\xff\xda\0\x08\x01\x01\0\0' "$3" '\0\x3f\xff\xd9'
}
jpeg baseline '\xff\xc0' '\x3f'
jpeg progressive '\xff\xc2' '\0'
seed image png '\x89PNG\x0d\x0a\x1a\x0a' \
  '\x00\x00\x00\x0dIHDR\x00\x00\x00\x01\x00\x00\x00\x01\x08\x04\x00\x00\x00\xb5\x1c\x0c\x02' \
  '\x00\x00\x00\x0bIDAT\x78\x9c\x63\x10\x68\x00\x00\x00\xa3\x00\x91\x0e\x65\x2b\xb0' \
  '\x00\x00\x00\x00IEND\xae\x42\x60\x82'
