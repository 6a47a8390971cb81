// Linked with the whole of one library, so that a call into a later one fails the build.
int main() {}
