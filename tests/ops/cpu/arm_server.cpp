// Calls the kernels of Arm libraries for a Python process that cannot load them. It runs under qemu; arm.py is its
// client.
//
// Arguments point into the client's memory. A page is copied to the same address here when a kernel first touches it,
// and the pages that changed go back with the result.
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

constexpr uint64_t kPage = 4096, kMostPages = 1 << 18;

struct Request {
  uint64_t function;  // 0 to look up the function whose library and name are the first two arguments
  uint64_t arguments[6];
};

struct Copy {
  char* address;
  char before[kPage];
};

int client_memory;
Copy* copies;
uint64_t copy_count;

void fetch_page(int, siginfo_t* fault, void*) {
  char* const page = reinterpret_cast<char*>(reinterpret_cast<uint64_t>(fault->si_addr) & -kPage);
  Copy& copy = copies[copy_count];
  if (++copy_count == kMostPages || syscall(SYS_pread64, client_memory, copy.before, kPage, page) != long(kPage) ||
      mmap(page, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page) {
    fprintf(stderr, "A kernel touched %p, which cannot be copied from the client.\n", fault->si_addr);
    _exit(1);
  }
  memcpy(copy.address = page, copy.before, kPage);
}

uint64_t look_up(const char* path, const char* name) {
  char own[kPage];  // A system call would fail on the client's memory, and not fault.
  void* const library = dlopen(strcpy(own, path), RTLD_NOW);
  if (!library) fprintf(stderr, "%s\n", dlerror());
  return library ? reinterpret_cast<uint64_t>(dlsym(library, name)) : 0;
}

// Writes the result, then each changed page's address with its old and new bytes, and then a null address.
void answer(uint64_t result) {
  fwrite(&result, sizeof result, 1, stdout);
  for (const Copy* copy = copies; copy < copies + copy_count; ++copy) {
    if (memcmp(copy->address, copy->before, kPage))
      fwrite(copy, sizeof *copy, 1, stdout), fwrite(copy->address, kPage, 1, stdout);
    munmap(copy->address, kPage);
  }
  copy_count = 0;
  fwrite(&copy_count, sizeof copy_count, 1, stdout), fflush(stdout);
}

}  // namespace

// The libraries call this one, as a table's descriptors are the client's.
extern "C" ssize_t pread(int descriptor, void* to, size_t size, off_t offset) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", getppid(), descriptor);
  const int own = open(path, O_RDONLY);
  const ssize_t got = syscall(SYS_pread64, own, to, size, offset);
  close(own);
  return got;
}

// The argument is a descriptor of the client's memory.
int main(int, char** arguments) {
  client_memory = atoi(arguments[1]);
  copies = static_cast<Copy*>(mmap(nullptr, kMostPages * sizeof(Copy), PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  struct sigaction action = {};
  action.sa_sigaction = fetch_page, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  answer(0);
  for (Request request; fread(&request, sizeof request, 1, stdin);) {
    const uint64_t* given = request.arguments;
    using Function = uint64_t (*)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
    answer(
        request.function
            ? reinterpret_cast<Function>(request.function)(given[0], given[1], given[2], given[3], given[4], given[5])
            : look_up(reinterpret_cast<const char*>(given[0]), reinterpret_cast<const char*>(given[1])));
  }
}
