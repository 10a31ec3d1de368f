// rxe cannot register a dmabuf, nor pin a mapping of one. So a test names a memfd that holds
// the dmabuf's bytes, and this rule checks the call as Linux would and then registers that.
#include "layer.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A backing is the memfd behind the dmabuf with that inode. The list has the newest first.
static struct backing {
	ino_t inode;
	int memfd;
	struct backing *next;
} *backings;

EXPORT void control_back_dmabuf(uint64_t inode, int memfd)
{
	struct backing *backing = malloc(sizeof(*backing));
	pthread_mutex_lock(&lock);
	*backing = (struct backing){.inode = inode, .memfd = memfd, .next = backings};
	backings = backing;
	pthread_mutex_unlock(&lock);
}

// memfd_of returns -1 if no test has named one.
static int memfd_of(ino_t inode)
{
	pthread_mutex_lock(&lock);
	struct backing *backing = backings;
	while (backing && backing->inode != inode)
		backing = backing->next;
	pthread_mutex_unlock(&lock);
	return backing ? backing->memfd : -1;
}

// check returns the error that Linux has for the arguments, or 0. It describes fd in file.
static int check(uint64_t offset, size_t length, uint64_t iova, int fd, int access, struct stat *file)
{
	const int writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	const int allowed = writes | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
	struct statfs fs;
	if (offset % getpagesize() != iova % getpagesize())
		return EINVAL;
	if ((access & ~allowed) || ((access & writes) && !(access & IBV_ACCESS_LOCAL_WRITE)))
		return EINVAL;
	if (fstatfs(fd, &fs) != 0 || fstat(fd, file) != 0)
		return EBADF;
	if (fs.f_type != DMA_BUF_MAGIC)
		return EINVAL;
	uint64_t size = file->st_size;
	return length == 0 || offset > size || length > size - offset ? EINVAL : 0;
}

static struct ibv_mr *reg_dmabuf_mr(struct rule *rule, struct ibv_pd *pd, uint64_t offset, size_t length,
				    uint64_t iova, int fd, int access)
{
	struct stat file;
	int error = check(offset, length, iova, fd, access, &file);
	if (error) {
		broken(rule);
		return refuse(error);
	}
	char *memory = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_of(file.st_ino), 0);
	if (memory == MAP_FAILED)
		return NULL;
	struct ibv_mr *mr = NEXT(ibv_reg_mr_iova2, pd, memory + offset, length, iova, access);
	// The region has pinned the pages, and needs no mapping.
	error = errno;
	munmap(memory, file.st_size);
	errno = error;
	return mr;
}

// siw ignores a region's iova, so no profile over it has the rule.
RULE(registers_dmabuf, .source = "the handler of UVERBS_METHOD_REG_DMABUF_MR, and ib_umem_dmabuf_get",
     .adapters = MLX5 | IRDMA_ROCE | BNXT_RE, .level = LEVEL_BENEATH, .ibv_reg_dmabuf_mr = reg_dmabuf_mr)
