// Two threads add to one sum. scripts/races trusts its silence only after this has been caught.

int main(void) {
    int sum = 0;
#pragma omp parallel for num_threads(2)
    for (int i = 0; i < 2; i++) {
        sum += i + 1;
    }
    return sum == 0;
}
